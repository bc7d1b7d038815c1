"""Decision trees under static shapes: binning, histograms, split search, growing and traversal. Private."""
