"""The operators of the `com.microsoft` domain, which optimised, quantised and converted models contain."""
