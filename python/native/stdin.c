/* Debian's libjansson.a is compiled for programs, and reaches `stdin` in a way that a shared
 * library cannot. The linker's --wrap=stdin gives it this copy in its place. */
#include <stdio.h>

extern FILE *real_stdin __asm__("__real_stdin");
FILE *wrapped_stdin __asm__("__wrap_stdin");

__attribute__((constructor)) static void copy_stdin(void) {
    wrapped_stdin = real_stdin;
}
