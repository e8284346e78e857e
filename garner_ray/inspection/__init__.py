"""Shows how a user's file would be read, without Ray and without storing anything."""
