/* When a CPU's helpers are worth their processor time. Each run is expected to go as the last one did. */
#ifndef CLINFER_PACE_H
#define CLINFER_PACE_H

#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <time.h>

#define SOON 1e-3            /* seconds, for which helpers spin before they give up */
#define WORTH_WAKING 8e-4    /* seconds of work: a helper takes 0.1 ms to arrive, and its caches are cold */
#define WORTH_SHARING 1.2e-5 /* seconds of work: in less, passing results between cores takes longer than it saves */
#define WINDOW 0.05          /* seconds between judgements of whether the caller gets a core when it wants one */
#define CROWDED 0.35         /* the share of that time that it must have waited, for helpers to be sent away */

typedef struct {
    int cores;           /* that the process may keep busy */
    int halvings;        /* of the team: when cores are short, a team mostly waits for its members */
    double began, ended; /* the last run */
    double seconds;      /* that it took, or 0 if the next has another shape */
    bool follows;        /* whether this run came soon after the last */
    double due, ran, waited;
} rhythm;

static double seconds_now(void) {
    struct timespec now = {0, 0};
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

/* How many of a file's first two words are numbers. */
static int read_numbers(const char *path, double numbers[2]) {
    FILE *file = fopen(path, "r");
    if (!file) return 0;
    const int count = fscanf(file, "%lf %lf", &numbers[0], &numbers[1]);
    fclose(file);
    return count;
}

/* Drivers count the machine's cores, whatever the affinity mask or a container's quota allows. */
static int usable_cores(int cores) {
    double quota[2] = {0, 0}, period[2] = {0, 0};
#ifdef CPU_COUNT
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0 && CPU_COUNT(&allowed) < cores) cores = CPU_COUNT(&allowed);
#endif
    if (read_numbers("/sys/fs/cgroup/cpu.max", quota) == 2)
        period[0] = quota[1];
    else if (read_numbers("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", quota) == 1)
        read_numbers("/sys/fs/cgroup/cpu/cpu.cfs_period_us", period);
    while (cores > 1 && quota[0] > 0 && period[0] > 0 && (cores - 1) * period[0] >= quota[0]) cores--;
    return cores;
}

/* Takes the seconds that the calling thread has run so far, and those that it has waited for a core. */
static void judge_load(rhythm *p, double ran, double waited) {
    const double wanted = ran - p->ran + waited - p->waited;
    if (p->ran > 0 && wanted >= 0 && wanted < WINDOW / 2) return;
    if (p->ran > 0 && wanted > 0) {
        const int halvings = p->halvings + (waited - p->waited > CROWDED * wanted ? 1 : -1);
        if (halvings >= 0 && p->cores >> halvings) p->halvings = halvings;
    }
    p->ran = ran;
    p->waited = waited;
}

static void begin_pace(rhythm *p, double now) {
    double nanoseconds[2];
    if (now > p->due) {
        p->due = now + WINDOW;
        if (read_numbers("/proc/thread-self/schedstat", nanoseconds) == 2)
            judge_load(p, nanoseconds[0] / 1e9, nanoseconds[1] / 1e9);
    }
    p->began = now;
    p->follows = now - p->ended < SOON;
}

/* The threads that this run should have, with the caller's. */
static int team_size(const rhythm *p) {
    const bool is_worth_it = p->seconds == 0 || p->seconds > (p->follows ? WORTH_SHARING : WORTH_WAKING);
    return is_worth_it ? p->cores >> p->halvings : 1;
}

/* Tells whether the helpers should stay for another run. */
static bool end_pace(rhythm *p, double now) {
    const bool had_helpers = team_size(p) > 1;
    p->ended = now;
    p->seconds = now - p->began;
    return had_helpers && p->follows;
}

#endif
