// A streaming server that imitates vLLM's completions and knows its own timings. Linux, 127.0.0.1 only.
//
//     pacer PORT TTFT_MS STEP_MS LIFETIME_S [STAMP_FILE]
//
// All streams tick together, and a stream's first token goes on the first tick at least TTFT_MS after
// its request. GET /truth gives what really happened since the last such call. With STAMP_FILE, each
// token is also recorded there as two int64: its request's prompt length, and the monotonic
// nanoseconds just before its write.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>
#include <time.h>
#include <unistd.h>

#define MOST_SOCKETS 8192
#define MODEL "openai-community/gpt2"

typedef struct {
    char *input;
    size_t received, room;
    bool streaming, wants_usage, wants_usage_each_token;
    int prompt_tokens, max_tokens, sent;
    int64_t arrived_ns, first_token_ns;
} Connection;

static Connection connections[MOST_SOCKETS];
static int highest_socket;
static FILE *stamps;
static struct {
    long requests, finished, tokens, short_writes;
    double ttft_ms, tpot_ms;
} truth;

static int64_t now_ns(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1000000000LL + t.tv_nsec;
}

static void drop(int fd) {
    free(connections[fd].input);
    connections[fd] = (Connection){0};
    close(fd);
}

// A client that leaves a whole socket buffer unread has failed the benchmark, so nothing is queued for it.
static void put(int fd, const char *bytes, size_t length) {
    if (send(fd, bytes, length, 0) != (ssize_t)length) {
        truth.short_writes += errno != EPIPE && errno != ECONNRESET;
        drop(fd);
    }
}

static void reply(int fd, int status, const char *body) {
    char out[1024];
    const char *form = "HTTP/1.1 %d X\r\ncontent-type: application/json\r\ncontent-length: %zu\r\n\r\n%s";
    put(fd, out, snprintf(out, sizeof out, form, status, strlen(body), body));
}

// One event as an HTTP chunk, with as many fields as vLLM's.
static int event(char *out, const Connection *c, const char *choices, bool with_usage) {
    char usage[128] = "null", json[768];
    if (with_usage)
        sprintf(usage, "{\"prompt_tokens\":%d,\"total_tokens\":%d,\"completion_tokens\":%d}",
                c->prompt_tokens, c->prompt_tokens + c->sent, c->sent);
    int length = sprintf(json,
                         "data: {\"id\":\"cmpl-%032llx\",\"object\":\"text_completion\",\"created\":%lld,"
                         "\"model\":\"" MODEL "\",\"choices\":[%s],\"usage\":%s}\n\n",
                         (long long)c->arrived_ns, (long long)time(NULL), choices, usage);
    return sprintf(out, "%x\r\n%s\r\n", length, json);
}

static void send_token(int fd) {
    Connection *c = &connections[fd];
    char out[2048], choice[256];
    bool last = ++c->sent >= c->max_tokens;
    sprintf(choice,
            "{\"index\":0,\"text\":\" the\",\"logprobs\":null,\"finish_reason\":%s,\"stop_reason\":null,"
            "\"prompt_token_ids\":null,\"token_ids\":null}",
            last ? "\"length\"" : "null");
    int length = event(out, c, choice, c->wants_usage_each_token);
    if (last) {
        if (c->wants_usage) length += event(out + length, c, "", true);
        length += sprintf(out + length, "e\r\ndata: [DONE]\n\n\r\n0\r\n\r\n");
        c->streaming = false;
    }
    int64_t record[2] = {c->prompt_tokens, now_ns()};
    truth.tokens++;
    if (c->sent == 1) {
        c->first_token_ns = record[1];
        truth.ttft_ms += (record[1] - c->arrived_ns) / 1e6;
    } else if (last) {
        truth.finished++;
        truth.tpot_ms += (record[1] - c->first_token_ns) / 1e6 / (c->sent - 1);
    }
    put(fd, out, length);
    if (stamps) fwrite(record, sizeof record, 1, stamps);
}

// The text after a JSON key, or "" if there is none.
static const char *value_of(const char *body, const char *key) {
    const char *at = strstr(body, key);
    return at ? at + strlen(key) + strspn(at + strlen(key), ": ") : "";
}

static void start_stream(int fd, const char *body) {
    static const char head[] = "HTTP/1.1 200 OK\r\nserver: uvicorn\r\ntransfer-encoding: chunked\r\n"
                               "content-type: text/event-stream; charset=utf-8\r\n\r\n";
    Connection *c = &connections[fd];
    c->arrived_ns = now_ns();
    const char *prompt = value_of(body, "\"prompt\"");
    c->prompt_tokens = *prompt == '[' ? 1 : strlen(body) / 5;  // exact for token ids, a guess for text
    if (*prompt == '[')
        for (; *prompt && *prompt != ']'; prompt++) c->prompt_tokens += *prompt == ',';
    c->max_tokens = atoi(value_of(body, "\"max_tokens\""));
    c->wants_usage = *value_of(body, "\"include_usage\"") == 't';
    c->wants_usage_each_token = *value_of(body, "\"continuous_usage_stats\"") == 't';
    c->sent = 0;
    c->streaming = true;
    truth.requests++;
    put(fd, head, sizeof head - 1);
}

static void tell_truth(int fd) {
    char body[512];
    snprintf(body, sizeof body,
             "{\"requests\":%ld,\"tokens\":%ld,\"short_writes\":%ld,\"ttft_mean_ms\":%.3f,\"tpot_mean_ms\":%.4f}",
             truth.requests, truth.tokens, truth.short_writes, truth.ttft_ms / (truth.requests ?: 1),
             truth.tpot_ms / (truth.finished ?: 1));
    memset(&truth, 0, sizeof truth);
    if (stamps) fflush(stamps);
    reply(fd, 200, body);
}

static bool starts_with(const char *text, const char *start) { return !strncmp(text, start, strlen(start)); }

static void answer_if_whole(int fd) {
    Connection *c = &connections[fd];
    const char *request = c->input, *head_end = strstr(request, "\r\n\r\n");
    if (!head_end) return;
    const char *length = strcasestr(request, "\r\ncontent-length:"), *body = head_end + 4;
    size_t body_bytes = length && length < head_end ? atol(length + 17) : 0;
    if (c->received < body - request + body_bytes) return;
    c->received = 0;
    if (starts_with(request, "POST /v1/completions")) start_stream(fd, body);
    else if (starts_with(request, "GET /truth")) tell_truth(fd);
    else if (starts_with(request, "GET /health")) reply(fd, 200, "");
    else if (starts_with(request, "GET /v1/models"))
        reply(fd, 200, "{\"object\":\"list\",\"data\":[{\"id\":\"" MODEL "\",\"max_model_len\":131072}]}");
    else reply(fd, 404, "{\"detail\":\"Not Found\"}");
}

static void receive(int fd) {
    Connection *c = &connections[fd];
    if (c->room < c->received + 16385) c->input = realloc(c->input, c->room = 2 * c->room + 16385);
    ssize_t got = read(fd, c->input + c->received, c->room - c->received - 1);
    if (got > 0) {
        c->input[c->received += got] = 0;
        answer_if_whole(fd);
    } else if (got == 0 || errno != EAGAIN) {
        drop(fd);
    }
}

static void watch(int poller, int fd) {
    epoll_ctl(poller, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN, {.fd = fd}});
}

static void accept_all(int poller, int listener) {
    for (int fd; (fd = accept4(listener, NULL, NULL, SOCK_NONBLOCK)) >= 0;) {
        if (fd >= MOST_SOCKETS) {
            close(fd);
            continue;
        }
        if (fd > highest_socket) highest_socket = fd;
        watch(poller, fd);
    }
}

static void tick(int64_t ttft_ns) {
    int64_t now = now_ns();
    for (int fd = 0; fd <= highest_socket; fd++)
        if (connections[fd].streaming && now >= connections[fd].arrived_ns + ttft_ns) send_token(fd);
}

int main(int argc, char **argv) {
    if (argc < 5) return fprintf(stderr, "usage: pacer PORT TTFT_MS STEP_MS LIFETIME_S [STAMP_FILE]\n"), 2;
    int64_t ttft_ns = atof(argv[2]) * 1e6, step_ns = atof(argv[3]) * 1e6;
    alarm(atoi(argv[4]));
    signal(SIGPIPE, SIG_IGN);
    if (argc > 5 && !(stamps = fopen(argv[5], "ab"))) return perror(argv[5]), 1;

    int yes = 1, listener = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
    struct sockaddr_in address = {AF_INET, htons(atoi(argv[1])), {htonl(INADDR_LOOPBACK)}};
    setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
    setsockopt(listener, IPPROTO_TCP, TCP_NODELAY, &yes, sizeof yes);
    if (bind(listener, (void *)&address, sizeof address) || listen(listener, 4096)) return perror("bind"), 1;

    int timer = timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK), poller = epoll_create1(0);
    struct timespec step = {step_ns / 1000000000, step_ns % 1000000000};
    timerfd_settime(timer, 0, &(struct itimerspec){step, step}, NULL);
    watch(poller, listener);
    watch(poller, timer);
    for (struct epoll_event ready[2048];;) {
        bool due = false;
        for (int count = epoll_wait(poller, ready, 2048, -1), i = 0; i < count; i++) {
            int fd = ready[i].data.fd;
            uint64_t ticks;
            if (fd == listener) accept_all(poller, listener);
            else if (fd == timer) due = read(timer, &ticks, sizeof ticks) > 0;
            else receive(fd);
        }
        if (due) tick(ttft_ns);  // last, because it may close sockets that are in `ready`
    }
}
