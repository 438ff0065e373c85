"""What the estimators for an error of known or estimated size share."""
