"""Corrections for an error of known or estimated size."""
