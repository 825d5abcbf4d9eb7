"""Every public function, beside the call that a user would otherwise make."""

TITLE = "Every function, seed "
