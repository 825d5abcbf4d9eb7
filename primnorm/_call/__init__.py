"""From a public function to native code: operations, their programs, `prepare` and `explain`."""
