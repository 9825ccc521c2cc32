"""What each operator means, one module a family. Importing `catalogue` defines them all."""
