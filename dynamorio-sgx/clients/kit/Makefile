# Builds NAME.so from each NAME.c here. A client links against nothing: Ratel finds its imports.

all: $(patsubst %.c,%.so,$(wildcard *.c))

%.so: %.c compile_flags.txt
	$(CC) @compile_flags.txt $(CFLAGS) -shared -nostdlib $< -lgcc -o $@
