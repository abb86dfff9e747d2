"""From text, images and audio to what a model reads."""
