"""A visible and an infrared camera on one mount, as one tracker."""
