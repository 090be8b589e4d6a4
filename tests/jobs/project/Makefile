CFLAGS = -O1 -Wall

check: primes
	./primes 100000

primes: main.o libsieve.a
	gcc -o $@ $^

libsieve.a: sieve.o
	ar rcsD $@ $^

%.o: %.c sieve.h
	gcc $(CFLAGS) -c $<

.PHONY: check
