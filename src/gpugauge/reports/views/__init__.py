"""Each view turns one kind of result into a document, and judges nothing."""
