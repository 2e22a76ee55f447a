"""What a trained model finds in a photo, and its graph for ONNX."""
