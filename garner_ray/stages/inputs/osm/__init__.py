"""The OpenStreetMap features around roads, such as shops and parks."""
