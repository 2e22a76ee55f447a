"""The predictor for checkpoints. Nothing else in `inference` imports torch."""
