"""Cox regression, corrected for measurement error."""
