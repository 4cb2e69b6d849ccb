"""Verifiers, and the grader that runs them in processes that can be killed."""
