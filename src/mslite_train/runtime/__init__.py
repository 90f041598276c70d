"""What lies between the C API and the public model classes. Not a public interface."""
