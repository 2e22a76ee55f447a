"""From images to their objects: what every command and validation predict with."""
