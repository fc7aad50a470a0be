"""Keys that OpenClaw has and Turnkeeper does not act on, so that they are not taken for typos."""

from turnkeeper.config import schema

_KEYS: dict[type[schema.Section], str] = {
    schema.Config: """
        accessGroups acp approvals audio audit auth bindings broadcast browser canvasHost channels
        cli commitments crestodian diagnostics discovery hooks logging marketplaces mcp media
        messages nodeHost plugins proxy security skills surfaces talk telemetry transcripts tui ui
        update web""",
    schema.AgentConfig: """
        agentDir blockStreamingBreak blockStreamingChunk blockStreamingCoalesce
        blockStreamingDefault bootstrapPromptTruncationWarning cliBackends contextLimits
        description elevatedDefault embeddedAgent envelopeElapsed envelopeTimestamp
        envelopeTimezone experimental fastModeDefault groupChat humanDelay identity
        imageGenerationModel imageMaxDimensionPx imageModel imageQuality
        mediaGenerationAutoProviderFallback mediaMaxMb memorySearch musicGenerationModel
        pdfMaxBytesMb pdfMaxPages pdfModel promptOverlays reasoningDefault repoRoot runRetries
        runtime silentReply skills skillsLimits skipBootstrap skipOptionalBootstrapFiles
        startupContext subagents thinkingDefault timeFormat toolProgressDetail tts
        typingIntervalSeconds typingMode utilityModel videoGenerationModel voiceModel""",
    schema.CompactionConfig: "postIndexSync",
    schema.HeartbeatConfig: """
        ackMaxChars activeHours directPolicy includeReasoning includeSystemPromptSection
        isolatedSession lightContext session skipWhenBusy suppressToolErrorWarnings
        timeoutSeconds""",
    schema.SandboxConfig: """
        backend browser docker mode prune scope sessionToolsVisibility ssh workspaceRoot""",
    schema.ModelOptions: "agentRuntime streaming",
    schema.Params: """
        anthropicBeta cacheControlTtl cachedContent context1m fastMode frequencyPenalty keep_alive
        num_ctx openaiWsWarmup parallel_tool_calls parallelToolCalls presencePenalty
        responsesCompactThreshold responsesServerCompaction seed service_tier serviceTier stop
        streaming textVerbosity tool_stream top_k transport""",
    schema.ModelsConfig: "catalogRefresh mode pricing",
    schema.ProviderConfig: "agentRuntime injectNumCtxForOpenAICompat localService region request",
    schema.ModelConfig: "agentRuntime baseUrl headers mediaInput metadataSource thinkingLevelMap",
    schema.Prices: "tieredPricing",
    schema.Compat: """
        nativeWebSearchTool requiresOpenAiAnthropicToolPayload supportsInstructions
        toolCallArgumentsEncoding visibleReasoningDetailTypes""",
    schema.SessionConfig: """
        agentToAgent parentForkMaxTokens resetTriggers threadBindings typingIntervalSeconds
        typingMode""",
    schema.MaintenanceConfig: "rotateBytes",
    schema.GatewayConfig: """
        allowRealIpFallback channelHealthCheckMinutes channelMaxRestartsPerHour
        channelStaleEventThresholdMinutes handshakeTimeoutMs http mode nodes push reload remote
        tailscale terminal tls tools""",
    schema.GatewayAuth: "allowTailscale trustedProxy",
    schema.ControlUi: """
        allowExternalEmbedUrls allowInsecureAuth basePath chatMessageMaxWidth
        dangerouslyAllowHostHeaderOriginFallback dangerouslyDisableDeviceAuth embedSandbox root""",
    schema.ToolPolicy: """
        agentToAgent byProvider codeMode elevated exec experimental fs links loopDetection media
        message profile sandbox sessions sessions_spawn subagents toolSearch toolsBySender web""",
    schema.MemoryConfig: "backend citations qmd",
    schema.CommandsConfig: """
        bash bashForegroundMs config debug mcp native nativeSkills ownerAllowFrom ownerDisplay
        ownerDisplaySecret plugins restart useAccessGroups""",
    schema.CronConfig: """
        failureAlert failureDestination maxConcurrentRuns retry store triggers webhook
        webhookToken""",
}


def foreign_keys(section: type[schema.Section]) -> list[str]:
    return _KEYS.get(section, "").split()
