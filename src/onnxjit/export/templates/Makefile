# ${notice}
# For another architecture, name its tools: make CC=aarch64-linux-gnu-gcc AR=aarch64-linux-gnu-ar

CFLAGS ?= -O2
OBJECTS = ${name}.o ${objects}
LIBRARIES = -lm -pthread

all: lib${name}.so lib${name}.a example

${name}.o: ${name}.c ${name}.h ${name}_plans.h
	$$(CC) $$(CPPFLAGS) $$(CFLAGS) -fPIC -pthread -c ${name}.c -o $$@

lib${name}.so: $$(OBJECTS)
	$$(CC) $$(CFLAGS) $$(LDFLAGS) -shared $$(OBJECTS) $$(LIBRARIES) -o $$@

lib${name}.a: $$(OBJECTS)
	rm -f $$@
	$$(AR) rcs $$@ $$(OBJECTS)

example: example.c lib${name}.a
	$$(CC) $$(CPPFLAGS) $$(CFLAGS) $$(LDFLAGS) example.c lib${name}.a $$(LIBRARIES) -o $$@

clean:
	rm -f ${name}.o lib${name}.so lib${name}.a example

.PHONY: all clean
