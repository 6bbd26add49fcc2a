"""Stage a batch's edits, audit them, and publish them together with the cursor."""
