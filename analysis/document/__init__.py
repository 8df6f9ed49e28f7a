"""The document that a result gives, and its renderers."""
