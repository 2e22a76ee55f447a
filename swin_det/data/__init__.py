"""Finding, reading and generating COCO-format data."""
