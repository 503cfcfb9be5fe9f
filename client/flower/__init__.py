"""The client's side of Flower: the ClientApp of a study, and the budget mod for users' apps."""
