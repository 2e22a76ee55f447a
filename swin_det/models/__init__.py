"""The Swin modules. They need only torch and know nothing of configs."""
