// Takes runtime/pace.h through made-up times. Each argument is "run,BEGIN,END" or "load,RAN,WAITED", in seconds.
#define _GNU_SOURCE
#include "pace.h"

int main(int count, char **arguments) {
    rhythm p = {.cores = 4, .due = 1e9};
    double a, b;
    (void)seconds_now;
    printf("%d\n", usable_cores(4096));
    for (int at = 1; at < count; at++) {
        if (sscanf(arguments[at], "load,%lf,%lf", &a, &b) == 2) {
            judge_load(&p, a, b);
        } else if (sscanf(arguments[at], "run,%lf,%lf", &a, &b) == 2) {
            begin_pace(&p, a);
            const int team = team_size(&p);
            printf("%d%s\n", team, end_pace(&p, b) ? " stay" : "");
        }
    }
}
