"""Takes a learner's params to the service, and from there to the actors."""
