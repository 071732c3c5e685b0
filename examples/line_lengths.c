/* A mapper can be any program. This one prints the length of each line, for a histogram:
 *
 *   cc -O2 -static -o line_lengths examples/line_lengths.c
 *   sshmr run --file line_lengths --mapper ./line_lengths --aggregate count -i books
 */
#include <stdio.h>

int main(void) {
    long length = 0;
    for (int c; (c = getchar()) != EOF;) {
        if (c == '\n') {
            printf("%ld\n", length);
            length = 0;
        } else {
            length++;
        }
    }
    return ferror(stdin) || fflush(stdout) != 0;
}
