"""Which corrected equations serve a model, and their solution."""

from functools import partial

from mepenal.design.design import Design
from mepenal.error_size.checks import refuse_curved
from mepenal.error_size.loadings import rows_alike
from mepenal.error_size.size import ErrorSize
from mepenal.estimators.corrected import scores
from mepenal.estimators.corrected.semiparametric import solve_semiparametric
from mepenal.estimators.cox.scores import solve_cox_score
from mepenal.estimators.known.problem import Correction, ErrorProblem
from mepenal.estimators.known.roots import solve_score
from mepenal.outcomes.families import Family

#: What the summary calls each method, and the families (or, for binary outcomes, links) it serves.
METHODS = {
    "least_squares": ("corrected least squares", ("gaussian",)),
    "corrected_score": ("corrected score", ("gaussian", "poisson", "gamma", "cox")),
    "conditional_score": ("conditional score", ("gaussian", "logit", "cox")),
    "semiparametric": ("semiparametric score", ("logit", "probit")),
}


def choose_method(design: Design, size: ErrorSize, family: Family, method: str | None) -> str:
    """Return the method that a user names, or else the first that applies."""
    normal = size.dist == "normal"
    coincides = method == "conditional_score" and normal and rows_alike(design, size)
    if family.linear and (method in (None, "corrected_score") or coincides):
        return "least_squares"
    if method is not None:
        return method
    if family.binary:
        plain = family.link == "logit" and normal and not design.curved_terms
        return "conditional_score" if plain else "semiparametric"
    return "conditional_score" if family.survival and normal else "corrected_score"


def check_method(design: Design, size: ErrorSize, family: Family, method: str) -> None:
    """Refuse a family, terms or an error that a method cannot correct."""
    (label, kinds), kind = METHODS[method], family.link if family.binary else family.name
    if kind not in kinds:
        raise ValueError(
            f"{method!r} is for {' or '.join(kinds)} models, and this one is {kind}. "
            "Leave out method=."
        )
    if method != "semiparametric":
        refuse_curved(design, f"This method ({label})")
    elif len(size.names) > 1:
        raise ValueError(
            "With a probit link, Laplace errors or nonlinear terms, a binary outcome needs the "
            f"semiparametric score. It takes one mismeasured variable, not {len(size.names)}. "
            "Use SIMEX or Calibration."
        )
    if method == "conditional_score" and size.dist != "normal":
        raise ValueError("The conditional score needs normal errors. Leave out method=.")


def solve_by(problem: ErrorProblem, method: str, posited: str = "normal") -> Correction:
    """Solve the equations of any method but least squares."""
    if problem.family.linear:
        return scores.solve_gaussian_conditional(problem)
    if problem.family.survival:
        return solve_cox_score(problem, method == "conditional_score")
    if method == "semiparametric":
        return solve_semiparametric(problem, posited)
    score = scores.corrected_score if method == "corrected_score" else scores.conditional_score
    return solve_score(partial(score, problem), METHODS[method][0], problem)
