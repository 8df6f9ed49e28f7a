"""What every other package uses: errors, diagnostics, options and progress."""
