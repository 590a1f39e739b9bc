"""How ranks find each other and learn of a death. Nothing here knows of tensors."""
