"""Statistics of typed columns, and the fitted transform in its Arrow and TensorFlow forms."""
