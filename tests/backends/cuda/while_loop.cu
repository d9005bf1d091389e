// A graph of one WHILE node, whose body spins for a given number of cycles.

static cudaGraphExec_t loop;

__global__ void turn(cudaGraphConditionalHandle goes_on, int* done, int turns, int cycles) {
    const long long end = clock64() + cycles;
    while (clock64() < end) {}
    cudaGraphSetConditional(goes_on, ++*done % turns);
}

extern "C" int instantiate(int turns, int cycles) {
    cudaGraph_t graph;
    cudaGraphNode_t node, body;
    cudaGraphNodeParams around = {cudaGraphNodeTypeConditional};
    int* done;
    cudaMalloc(&done, sizeof *done);
    cudaMemset(done, 0, sizeof *done);
    cudaGraphCreate(&graph, 0);
    cudaGraphConditionalHandleCreate(&around.conditional.handle, graph, 1, cudaGraphCondAssignDefault);
    around.conditional.type = cudaGraphCondTypeWhile;
    around.conditional.size = 1;
    cudaGraphAddNode(&node, graph, nullptr, nullptr, 0, &around);
    void* arguments[] = {&around.conditional.handle, &done, &turns, &cycles};
    cudaKernelNodeParams kernel = {reinterpret_cast<void*>(turn), dim3(1), dim3(1), 0, arguments};
    cudaGraphAddKernelNode(&body, around.conditional.phGraph_out[0], nullptr, 0, &kernel);
    return cudaGraphInstantiate(&loop, graph);
}

extern "C" int replay() { return cudaGraphLaunch(loop, nullptr); }
