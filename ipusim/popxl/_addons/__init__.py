"""The C++ ops of popxl-addons and its applications, as operators. Nothing is compiled."""
