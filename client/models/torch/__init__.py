"""The torch back end: users' modules, and the built-in models with a custom loss."""
