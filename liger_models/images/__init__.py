"""From image files to a vision model's inputs."""
