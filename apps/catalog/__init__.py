"""What can be called: toolsets, loaded, checked and compiled."""
