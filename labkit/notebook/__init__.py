"""What exists only in a notebook: the `%%ranks` magic and the widgets."""
