"""The estimators. Each supplies its own mathematics to the one `fit`."""
