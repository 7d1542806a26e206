"""Tables: their file formats, the roles of their columns, and the labels in their cells."""
