// Runs the kernels without ggml or Python, so that they can be sanitised and emulated. kernel_driver.py is the other
// side.
//
//   driver         lists the instruction sets that this CPU runs
//   driver NAME    answers requests from stdin: a list of int32, then arrays, each in memory of exactly its size
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "compute/attention_job.h"
#include "compute/schedule.h"

using namespace edgespec;

template <class T>
std::vector<T> receive(size_t count) {
    std::vector<T> values(count);
    if (count && std::fread(values.data(), sizeof(T), count, stdin) != count) std::exit(0);
    return values;
}

int number() { return receive<int32_t>(1)[0]; }

void send(const std::vector<float>& values) {
    std::fwrite(values.data(), sizeof(float), values.size(), stdout);
    std::fflush(stdout);
}

template <class T, class U>
Rows<T> rows_of(std::vector<U>& values, int64_t size, int64_t count, int64_t groups = 1) {
    return {
        reinterpret_cast<uint8_t*>(values.data()), {count, groups, 1}, {size * sizeof(U), count * size * sizeof(U), 0}};
}

void run(const Schedule& schedule, int threads) {
    Team team(threads);
    std::vector<std::thread> workers;
    for (int thread = 0; thread < threads; thread++) {
        workers.emplace_back([&, thread] {
            std::vector<float> scratch(schedule.scratch_floats());
            schedule.run(team, thread, threads, scratch.data());
        });
    }
    for (std::thread& worker : workers) worker.join();
}

// Answers with the product, then with the matrix as read back from its packed form.
void multiply(const Isa& isa, int threads) {
    const int format = format_of(Type(number())), rows = number(), columns = number(), tokens = number();
    PackedMatrix matrix = {format, rows, columns, isa.tile_rows, nullptr};
    const auto file = receive<uint8_t>(rows * matrix.units() * kFormats[format].file_bytes);
    auto input = receive<float>(size_t(tokens) * columns);
    std::vector<uint8_t> packed(matrix.bytes());
    matrix.data = packed.data();
    pack(matrix, file.data(), threads);

    std::vector<Activation> activations(size_t(tokens) * columns / kBlock);
    std::vector<float> product(size_t(tokens) * rows), read_back(size_t(rows) * columns);
    std::vector<int32_t> ids(rows);
    for (int row = 0; row < rows; row++) ids[row] = row;
    const Bytes shared(activations.data(), activations.size() * sizeof(Activation));
    Schedule schedule;
    schedule.add(std::make_unique<QuantizeJob>(isa.matrix[format], rows_of<const float>(input, columns, tokens),
                                               columns, activations.data(), threads),
                 {{}, {shared}});
    schedule.add(std::make_unique<MultiplyJob>(
                     isa, std::vector<Product>{{matrix, activations.data(), product.data(), rows}}, tokens, threads),
                 {{shared}, {}});
    schedule.add(std::make_unique<EmbedJob>(isa, matrix, ids.data(), rows, read_back.data()), {});
    run(schedule, threads);
    send(product);
    send(read_back);
}

void attend(const Isa& isa, int threads) {
    const Type type = Type(number());
    const int key_size = number(), value_size = number(), heads = number(), kv_heads = number(), queries = number();
    const int columns = number(), cell_count = number(), has_cells = number(), has_sinks = number();
    const int has_positions = number();
    const auto bytes = [&](int size) -> size_t { return type == Type::F16 ? 2 * size : size / kBlock * 34; };
    const auto scalars = receive<float>(2);
    auto query = receive<float>(size_t(heads) * queries * key_size);
    const auto keys = receive<uint8_t>(cell_count * kv_heads * bytes(key_size));
    const auto values = receive<uint8_t>(cell_count * kv_heads * bytes(value_size));
    auto mask = receive<uint16_t>(size_t(queries) * columns);
    const auto cells = receive<int32_t>(has_cells ? columns : 0);
    const auto sinks = receive<float>(has_sinks ? heads : 0);
    const auto positions = receive<int32_t>(has_positions ? cell_count : 0);
    std::vector<float> out(size_t(queries) * heads * value_size);

    const auto view = [&](const std::vector<uint8_t>& cache, int size) {
        return CacheView{type, size, cache.data(), kv_heads * bytes(size), bytes(size)};
    };
    const AttentionLayer layer = {
        view(keys, key_size),
        view(values, value_size),
        scalars[0],
        scalars[1],
        rows_of<const float>(query, key_size, queries, heads),
        rows_of<float>(out, value_size, heads, queries),
        has_sinks ? sinks.data() : nullptr,
        kv_heads,
    };
    auto job = std::make_unique<GroupQueriesJob>(Visibility{rows_of<const uint16_t>(mask, columns, queries), columns,
                                                            has_cells ? cells.data() : nullptr,
                                                            has_positions ? positions.data() : nullptr});
    const GroupQueriesJob& grouping = *job;
    Schedule schedule;
    schedule.add(std::move(job), {{}, {grouping.result()}});
    schedule.add(std::make_unique<AttentionJob>(isa, layer, grouping, threads), {{grouping.result()}, {}});
    run(schedule, threads);
    send(out);
}

int main(int count, char** arguments) {
    std::vector<const Isa*> sets;
    while (const Isa* isa = supported_isa(int(sets.size()))) sets.push_back(isa);
#ifdef EDGESPEC_VNNI_AS_AVX512
    if (!sets.empty() && sets[0] == &kAvx512) sets.push_back(&kAvxVnni);
#endif
    for (const Isa* isa : sets) {
        if (count == 1) std::puts(isa->name);
        while (count > 1 && std::strcmp(isa->name, arguments[1]) == 0) {
            const int request = number(), threads = number();
            (request == 0 ? multiply : attend)(*isa, threads);
        }
    }
}
