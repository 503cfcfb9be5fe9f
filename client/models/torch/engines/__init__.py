"""The engines that train and evaluate a torch module, and the selection among them."""
