"""The grammar service: sessions, mask slots and a Redis store around the compiler."""
