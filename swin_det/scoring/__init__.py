"""COCO scores, and which detections were right."""
