"""Transforms from learners to a learner. They know learners only through the protocol."""
