"""How the scikit-learn estimators encode a table, train on it, and calibrate the result."""
