"""Episodes: what the policy is asked, what it answers, and how that scores."""
