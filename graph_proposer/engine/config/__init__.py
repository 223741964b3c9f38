"""What runs in the API process, before any weights load."""
