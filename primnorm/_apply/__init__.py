"""Post-ops on their own, and the set-up that they share with softmax."""
