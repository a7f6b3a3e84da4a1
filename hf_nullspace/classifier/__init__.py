"""`ContinualClassifier`, its settings and its saved format."""
