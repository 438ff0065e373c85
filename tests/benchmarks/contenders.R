# Each R package's way to do each job, with the arguments and output of contenders.py.

arguments <- commandArgs(trailingOnly = TRUE)
job <- jsonlite::fromJSON(file.path(arguments[2], "job.json"))
source_file <- file.path(arguments[2], "table.bin")
table <- matrix(readBin(source_file, "double", file.size(source_file) / 8), job$n)
x <- paste0("x", seq_len(job$p))
z <- paste0("z", seq_len(job$k))
w <- paste0("w", seq_len(ncol(table) - 1 - job$p - job$k))
colnames(table) <- c("y", x, z, w)
extra <- readBin(file.path(arguments[2], "extra.bin"), "double", job$n)

sum_of <- function(...) paste(c(...), collapse = " + ")

glmnet <- function() {
  y <- table[, "y"]
  if (job$family == "cox") y <- survival::Surv(y, extra)
  measured <- table[, c(x, z)]
  wide <- job$k > job$n
  first <- cbind(1, table[, c(w, if (!wide) z)])
  ratio <- if (wide) 0.05 else 0.001
  function() {
    columns <- measured
    if (job$family == "gaussian") {
      columns[, x] <- first %*% solve(crossprod(first), crossprod(first, measured[, x]))
    }
    if (job$task == "cv") {
      return(glmnet::cv.glmnet(columns, y, nfolds = 10, lambda.min.ratio = ratio)$lambda.min)
    }
    path <- glmnet::glmnet(columns, y, family = job$family, lambda.min.ratio = ratio)
    fit <- if (job$family == "gaussian") job$n * log(deviance(path)) else deviance(path)
    path$beta[, which.min(fit + log(job$n) * path$df)]
  }
}

aer <- function() {
  frame <- as.data.frame(table)
  model <- as.formula(paste("y ~", sum_of(x, z), "|", sum_of(w, z)))
  function() sqrt(diag(sandwich::sandwich(AER::ivreg(model, data = frame))))
}

fixest <- function() {
  fixest::setFixest_nthreads(1)
  codes <- readBin(file.path(arguments[2], "factors.bin"), "integer", 2 * job$n)
  frame <- data.frame(table, matrix(codes, job$n, dimnames = list(NULL, c("f1", "f2"))))
  vcov <- if (job$task == "absorb") ~f1 else "hetero"
  if (job$family == "poisson") {
    model <- as.formula(paste("y ~", sum_of(x, z), "| f1 + f2"))
    return(function() fixest::se(fixest::fepois(model, frame, vcov = vcov)))
  }
  model <- as.formula(paste("y ~", sum_of(z), "| f1 + f2 |", sum_of(x), "~", sum_of(w)))
  function() fixest::se(fixest::feols(model, frame, vcov = vcov))
}

# The routine beneath coxph, with no formula, no checks and no robust errors.
coxph_fit <- function() {
  columns <- table[, c(x, z)]
  y <- survival::Surv(table[, "y"], extra)
  control <- survival::coxph.control()
  function() survival::coxph.fit(columns, y, NULL, NULL, NULL, control, NULL, "efron", NULL)$var
}

svyglm <- function() {
  cluster <- (seq_len(job$n) - 1) %/% 50
  frame <- data.frame(table, extra, cluster, stratum = cluster %/% 10)
  model <- as.formula(paste("y ~", sum_of(x, z)))
  function() {
    design <- survey::svydesign(~cluster, strata = ~stratum, weights = ~extra, data = frame)
    survey::SE(survey::svyglm(model, design, family = quasibinomial()))
  }
}

# Quadratic SIMEX with what its jackknife needs: 100 refits at each of four levels of added noise.
simex_loop <- function() {
  frame <- as.data.frame(table[, c("y", x, z)])
  if (job$family == "cox") frame$y <- survival::Surv(frame$y, extra)
  levels <- c(0, 0.5, 1, 1.5, 2)
  refit <- function(level) {
    frame$x1 <- frame$x1 + rnorm(job$n, sd = sqrt(level * job$error_var))
    fit <- switch(job$family,
      gaussian = lm(y ~ ., frame), cox = survival::coxph(y ~ ., frame), glm(y ~ ., job$family, frame)
    )
    c(coef(fit), vcov(fit))
  }
  function() {
    means <- sapply(levels[-1], function(level) rowMeans(replicate(100, refit(level))))
    c(1, -1, 1) %*% qr.solve(outer(levels, 0:2, "^"), t(cbind(refit(0), means)))
  }
}

cpu <- function() sum(proc.time()[c("user.self", "sys.self")])

# R's clock counts milliseconds, so quick calls are timed in batches.
best_seconds <- function(call, budget) {
  timed <- function(calls) {
    start <- cpu()
    for (i in seq_len(calls)) call()
    cpu() - start
  }
  first <- timed(1)
  batch <- ceiling(0.05 / max(first, 0.001))
  times <- if (batch == 1) first
  while (length(times) < 1 || sum(times) < budget) times <- c(times, timed(batch))
  min(times) / batch
}

call <- get(arguments[1])()
invisible(call())
budget <- as.numeric(arguments[3])
best <- if (budget > 0) best_seconds(call, budget) else 0
peak <- grep("VmHWM", readLines("/proc/self/status"), value = TRUE)
cat(best, cpu(), as.numeric(gsub("\\D", "", peak)) / 1024, "\n")
