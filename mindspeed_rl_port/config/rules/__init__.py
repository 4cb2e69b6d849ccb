"""What is refused before launch."""
